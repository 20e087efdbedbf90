"""One module for each optional outside library. The core imports none of them."""
