"""Surviving workers that die, join or leave."""
