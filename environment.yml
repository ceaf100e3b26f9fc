# From the project's root: conda env create -f environment.yml
name: hallucination-lens
channels:
  - conda-forge
dependencies:
  - python=3.15
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[lab,test]
