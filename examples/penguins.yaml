# Palmer penguins, by Kristen Gorman and Palmer Station LTER. Get penguins.csv from github.com/mwaskom/seaborn-data,
# and save it in penguins/ under the folder that MILEPOST_DATA names. A fifth of the rows is held out for evaluation.
task: {kind: tabular, label: species}
data: ${MILEPOST_DATA}/penguins/penguins.csv
