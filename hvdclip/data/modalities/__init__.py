"""Images, audio, video and text: each is one module here, and one line in `registry`."""
