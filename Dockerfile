# strop for NVIDIA GPUs. This file has been linted with hadolint, but the image has never been built.
#
#   docker build --tag strop .
#   docker run --gpus all --ipc host --volume "$PWD:/project" strop doctor
#
# torch's wheels bring their own CUDA libraries, so the base image is the smallest one. Tools that run the model's code
# need user namespaces, which Docker's default profiles forbid: see docs/sandbox.md.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04

# Triton and torch.compile need a C and C++ compiler and Python's headers at run time.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

COPY pyproject.toml README.md LICENSE requirements.lock /opt/strop/
COPY src /opt/strop/src
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /opt/strop/requirements.lock '/opt/strop[cluster,vision]'

WORKDIR /project
ENTRYPOINT ["strop"]
CMD ["--help"]
