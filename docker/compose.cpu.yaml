# Laid over compose.yaml on a machine with no GPU.
services:
  aquaserve:
    image: aquaserve:cpu
    build:
      args: { DEVICE: cpu }
    deploy: !reset null
