"""The built-in transformer, and how a configuration and pretrained weights set it up."""
