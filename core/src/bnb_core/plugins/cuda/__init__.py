"""What is particular to CUDA plugins: their kernel table, library, ranking and driver."""
