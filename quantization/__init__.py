"""The home of Sculler's quantization algorithms and file formats. It exports nothing yet."""
