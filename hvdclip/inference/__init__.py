"""Uses what was fitted or saved: labels new data, searches features, and finds wrong pairs."""
