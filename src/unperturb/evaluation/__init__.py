"""What a defence is worth: evaluate, attack, tune, certify and reproduce."""
