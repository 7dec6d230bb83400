"""The defences, the contract that they share, and how a name becomes one."""
