# @package _global_
target: gap  # a column, or a difference such as l_test-l_train
factors: null  # the columns that the experiment varied; null: the study's own
where: null  # keep some rows, as in where='"converged and lr < 0.1"'
tau: b  # Kendall's variant: b allows for ties, a does not
test_size: null  # for sign-error; null: the table's test_size column
target_unit: null  # for sign-error: fraction or percent

second_target: test_robust_acc  # analysed too, where the table has it
baseline: average_ce_pgd  # tells robust models from the rest, and enters every regression
robust_threshold: 1.5  # robust models have baseline <= this
sharpness_threshold: 2.0  # the sharpness figure shows models with baseline < this
control: train_robust_error  # held fixed in the partial tau

bootstrap: 1000  # resamples behind each interval; 0: no intervals
folds: 5
max_selected: 4  # steps of forward selection
analysis_seed: 0  # for resamples and folds

scatter: null  # measures in figures/scatter.pdf; null: the six strongest
color_by: null  # the factor that colours it; null: method, or else the first
