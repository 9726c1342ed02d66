"""Where DeepEP V2 defines its buffers."""
