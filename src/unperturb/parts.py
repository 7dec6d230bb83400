"""The public building blocks, for writing a method of your own. See docs/methods.md."""

from unperturb.defences.clipure import CosineCLIPure, PriorCLIPure
from unperturb.purify.denoisers import GaussianDenoiser
from unperturb.purify.guides import Recombination
from unperturb.purify.noise import ManiNoise, WhiteNoise
from unperturb.purify.rounds import Round
from unperturb.purify.schedules import EDM, VE, VP, ddpm_sigma, ddpm_sigmas
from unperturb.purify.solvers import EulerMaruyama, Exponential, ExponentialHeun, Heun, Step, VPEulerMaruyama
from unperturb.purify.tiling import Tiled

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
