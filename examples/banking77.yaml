# Banking77, by Casanueva et al. at PolyAI (CC BY 4.0): questions to a bank, of 77 intents. Get train.csv and test.csv
# from github.com/PolyAI-LDN/task-specific-datasets, and save them in banking77/ under the folder that MILEPOST_DATA
# names.
task: {kind: text, model: sentence-transformers/all-MiniLM-L6-v2, label: category}
data:
  train: ${MILEPOST_DATA}/banking77/train.csv
  eval: ${MILEPOST_DATA}/banking77/test.csv
