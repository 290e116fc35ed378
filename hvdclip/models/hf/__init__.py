"""Two-tower models from Hugging Face transformers, and timm towers beside them."""
