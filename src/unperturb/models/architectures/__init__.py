"""The networks that we define ourselves, and the forms of them and of diffusers' U-Net that run fast."""
