"""Architectures that transformers lacks. An export carries a copy of its file, so each file here
imports only torch and transformers. Their parts have the names of CLIP's and CLAP's."""
