"""What quantized data is made of, in the form that every backend takes."""
