name: regression
channels:
  - pytorch
  - nvidia
  - conda-forge
dependencies:
  - python=3.11
  - pytorch=2.1.0
  - pytorch-cuda=12.1
  - numpy>=1.26
  - conda-forge::tqdm=4.66
  - pip
  - pip:
      - einops==0.8.0
