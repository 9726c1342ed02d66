"""The dispatch and combine of DeepEP V2, made of normal mode and permute. See docs/deep-ep-programs.md."""
