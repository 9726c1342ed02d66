"""The dispatch and combine of DeepEP V2, over both engines. See docs/deep-ep-programs.md."""
