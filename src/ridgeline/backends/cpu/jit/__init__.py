"""Writing, compiling, caching and running kernels. Nothing here knows of products or attention."""
