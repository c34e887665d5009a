# For Zensical. `make docs` copies the README, docs/ and examples/ into docs_dir, so that links work as in the repository.
site_name: Milepost
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
theme:
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]
validation: {invalid_links: true, invalid_link_anchors: true}
nav:
  - README.md
  - Guides:
      - docs/walkthrough.md
      - docs/own-loop.md
      - docs/writing-a-task.md
      - docs/sweeps.md
      - docs/comparing.md
      - docs/exporting.md
      - docs/slim.md
      - docs/cluster.md
      - docs/trackers.md
      - docs/watch.md
      - docs/from-pytorch.md
      - docs/from-estimator.md
      - docs/from-tf-object-detection.md
      - docs/from-paddledetection.md
  - Tasks:
      - docs/data.md
      - docs/images.md
      - docs/tables.md
      - docs/table-files.md
      - docs/detection.md
      - docs/detection-data.md
      - docs/detection-scores.md
      - docs/text.md
      - docs/language.md
      - docs/fine-tuning.md
  - Reference:
      - docs/settings.md
      - docs/commands.md
      - docs/tasks.md
      - docs/training.md
      - docs/evaluation.md
      - docs/proof.md
      - docs/report.md
      - docs/safety.md
      - docs/devices.md
      - docs/storage.md
  - Internals:
      - docs/performance.md
      - docs/reliability.md
      - docs/format.md
      - docs/architecture.md
