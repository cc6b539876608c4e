"""`python -m bnb_core doctor`: what is installed, which plugin serves each GPU, and what to do if none does."""
