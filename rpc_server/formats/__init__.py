"""Finding an array's rows in a file, with one module for each file format."""
