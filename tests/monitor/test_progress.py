from trainloop.monitor.progress import Progress


def test_after_a_resume_the_time_left_counts_only_the_steps_still_to_come(capsys):
    progress = Progress(first_step=50, total_steps=100)
    progress.started -= 100  # ten seconds for each of its ten steps
    progress({"event": "step", "step": 60, "train_loss_batch": 1.0, "tokens": 1, "step_time": 1.0})
    assert "step 60/100 [01:40, 06:40 left" in capsys.readouterr().err
