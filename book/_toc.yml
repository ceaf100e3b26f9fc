format: jb-book
root: book/intro
parts:
  - caption: Start
    chapters:
      - file: notebooks/00_quickstart
      - file: notebooks/01_what_is_hallucination
      - file: book/first_report
  - caption: Known facts (Jiang et al.)
    chapters:
      - file: notebooks/02_known_facts
      - file: notebooks/03_popularity
      - file: notebooks/04_lens_curves
      - file: book/explorer
      - file: notebooks/05_topk_frequencies
      - file: notebooks/06_module_ablations
      - file: notebooks/07_svm_detection
      - file: notebooks/07b_direct_answers
  - caption: INSIDE (Chen et al.)
    chapters:
      - file: notebooks/08_eigenscore
      - file: notebooks/09_detection_tables
      - file: notebooks/10_feature_clipping
      - file: notebooks/11_sensitivity
  - caption: Beyond the papers
    chapters:
      - file: notebooks/12_better_detectors
      - file: notebooks/12b_wrong_words
      - file: notebooks/12c_which_detector
      - file: notebooks/12d_shipped_detector
      - file: notebooks/13_extend
  - caption: Verdicts
    chapters:
      - file: notebooks/14_scoreboard
      - file: book/hypotheses
      - file: book/figure_index
  - caption: Guide
    chapters:
      - file: book/running
      - file: book/verifying
      - file: book/scoring
      - file: book/spans
      - file: book/grading
      - file: book/library
      - file: book/extending
      - file: book/profiles
      - file: book/data
      - file: book/clusters
      - file: book/publishing
      - file: book/speed
  - caption: Reference
    chapters:
      - file: book/glossary
      - file: book/architecture
      - file: book/engine
      - file: book/api
      - file: book/references
      - file: book/cite
