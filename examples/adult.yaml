# The Adult census data, by Barry Becker and Ronny Kohavi. Get adult.data and adult.test from the UCI Machine Learning
# Repository, and save them as they are in adult/ under the folder that MILEPOST_DATA names.
task: {kind: tabular, label: income}
data:
  train:
    path: ${MILEPOST_DATA}/adult/adult.data
    columns: &columns    # The files have no header.
      [age, workclass, fnlwgt, education, education_num, marital_status, occupation, relationship, race, sex,
       capital_gain, capital_loss, hours_per_week, native_country, income]
  eval:
    test:
      path: ${MILEPOST_DATA}/adult/adult.test
      columns: *columns
      label_map: {"<=50K.": "<=50K", ">50K.": ">50K"}
