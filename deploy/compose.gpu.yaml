# Gives lossd a GPU. Needs the NVIDIA Container Toolkit.
services:
  lossd:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
