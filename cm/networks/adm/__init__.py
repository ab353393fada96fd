"""The ADM U-Net and classifier (Dhariwal and Nichol 2021), and their kernels."""
