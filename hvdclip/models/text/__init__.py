"""Text encoders, which serve as both towers."""
