"""Where, and in what precision, torch modules run."""
