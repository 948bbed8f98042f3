# The default GPU stack for conda users, with nvcc. Package versions come from pyproject.toml.
#   conda env create -f environment.yml && conda activate labkit && labkit run
name: labkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - cuda-version=12.9
  - cuda-nvcc
  - pip
  - pip:
      - -e .[cuda12,trt10-cu12,lab]
