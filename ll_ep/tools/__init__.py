"""What `ll-ep doctor`, `bench` and `size` do. See docs/tools.md."""
