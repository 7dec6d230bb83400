"""The public building blocks, for writing a method of your own. See docs/methods.md."""

from unperturb.defences.clipure import CosineCLIPure, PriorCLIPure
from unperturb.defences.diffusion.guides import Recombination
from unperturb.defences.diffusion.noises import ManiNoise, WhiteNoise
from unperturb.defences.diffusion.rounds import Round
from unperturb.diffusion.denoisers import GaussianDenoiser
from unperturb.diffusion.processes import EDM, VE, VP
from unperturb.diffusion.sigmas import ddpm_sigma, ddpm_sigmas
from unperturb.diffusion.solvers import EulerMaruyama, Exponential, ExponentialHeun, Heun, VPEulerMaruyama
from unperturb.diffusion.step import Step
from unperturb.diffusion.tiling import Tiled

__all__ = [
    "EDM",
    "VE",
    "VP",
    "CosineCLIPure",
    "EulerMaruyama",
    "Exponential",
    "ExponentialHeun",
    "GaussianDenoiser",
    "Heun",
    "ManiNoise",
    "PriorCLIPure",
    "Recombination",
    "Round",
    "Step",
    "Tiled",
    "VPEulerMaruyama",
    "WhiteNoise",
    "ddpm_sigma",
    "ddpm_sigmas",
]
