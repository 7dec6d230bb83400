"""The command line: parsing and printing only. Commands import torch when they run, not before."""
