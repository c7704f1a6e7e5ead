"""What is measured. `catalog` lists the suites, and names the module that has each one's calls."""
