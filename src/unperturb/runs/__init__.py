"""Long runs: the folder that lets them resume, and the workers that share them."""
