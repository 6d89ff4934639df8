"""`sculler tokenize` saves rows that train exactly as their text does."""

from llm import cli


def test_saved_tokens_train_as_the_text_does(job, model_dir, data_dir, tmp_path, capsys):
    words = [f"--model={model_dir}", f"--dataset={data_dir}/train.json", "--split_dataset_ratio=4"]
    words += ["--to_cached_dataset=true", f"--output_dir={tmp_path}/tokens"]
    assert cli.main(["finetune", *words]) == 2
    assert "run `sculler tokenize`" in capsys.readouterr().err
    assert cli.main(["tokenize", *words]) == 0
    assert "18 in train, 4 in val" in capsys.readouterr().err

    job.keys |= {"max_steps": 2, "do_eval": True}
    job.run(dataset_name_or_path=data_dir / "train.json", val_size=4)
    swift = {
        f"cached_{k}dataset": tmp_path / "tokens" / v
        for k, v in {"": "train", "val_": "val"}.items()
    }
    for name, keys in {"ours": {}, "swift": swift | {"dataset_name_or_path": None}}.items():
        job.run(**{"dataset_name_or_path": tmp_path / "tokens"} | keys, output_dir=tmp_path / name)
        assert job.weights(tmp_path / name) == job.weights()
        loss = job.record(tmp_path / name)["results"]["eval_loss"]
        assert loss == job.record()["results"]["eval_loss"]


def test_keys_that_act_during_training_are_refused(model_dir, data_dir, tmp_path, capsys):
    words = [f"--model_name_or_path={model_dir}", f"--dataset_name_or_path={data_dir}", "--lazy"]
    assert cli.main(["tokenize", *words, f"--output_dir={tmp_path}"]) == 2
    assert "lazy acts during training" in capsys.readouterr().err
