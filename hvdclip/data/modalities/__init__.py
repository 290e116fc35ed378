"""Images, audio, video and text: how each is recognised, decoded and augmented."""
