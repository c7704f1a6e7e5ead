"""Every private or version-dependent API that the package uses, one module for each library."""
