"""The baseline of photos.py: diffusers' DDPM recipe, for a given processor time.

Its example's network and rate suit days on a GPU, and would give only noise in minutes. So the
network is about as large as cm's, and the rate is ten times the example's.
"""

import math
import time

import numpy as np
import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from torch.nn import functional as F

from cm.networks import runtime

BATCH, RATE, SAMPLING_STEPS = 16, 1e-3, 50


def train_and_sample(
    pictures: np.ndarray, labels: np.ndarray, wanted: np.ndarray, seconds: float, seed: int
) -> np.ndarray:
    """One sample for each `wanted` label."""
    torch.manual_seed(seed)
    x, y = (
        torch.from_numpy(pictures).permute(0, 3, 1, 2) / 127.5 - 1,
        torch.from_numpy(labels).long(),
    )
    net = UNet2DModel(
        block_out_channels=(32, 64, 96),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        attention_head_dim=32,
        norm_num_groups=8,
        num_class_embeds=int(y.max()) + 1,
    ).to(memory_format=torch.channels_last)
    scheduler, average = DDPMScheduler(), EMAModel(net.parameters(), use_ema_warmup=True)
    optimizer = torch.optim.AdamW(
        net.parameters(), RATE, (0.95, 0.999), weight_decay=1e-6, fused=True
    )
    half = torch.autocast("cpu", enabled=runtime.has_bf16(torch.device("cpu")))
    began = time.process_time()
    while (done := (time.process_time() - began) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = RATE * min(50 * done, math.cos(math.pi * done / 2) ** 2)
        rows, timesteps = torch.randint(len(x), (BATCH,)), torch.randint(1000, (BATCH,))
        clean = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, x[rows], x[rows].flip(3))
        noise = torch.randn_like(clean)
        with half:
            estimate = net(scheduler.add_noise(clean, noise, timesteps), timesteps, y[rows]).sample
        optimizer.zero_grad()
        F.mse_loss(estimate.float(), noise).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1)
        optimizer.step()
        average.step(net.parameters())
    average.copy_to(net.parameters())
    scheduler.set_timesteps(SAMPLING_STEPS)
    parts = []
    for part in torch.from_numpy(wanted).long().split(50):
        sample = torch.randn(len(part), *x.shape[1:])
        for timestep in scheduler.timesteps:
            with torch.no_grad(), half:
                estimate = net(sample, timestep, part).sample
            sample = scheduler.step(estimate.float(), timestep, sample).prev_sample
        parts.append(sample)
    return ((torch.cat(parts).clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).numpy()
