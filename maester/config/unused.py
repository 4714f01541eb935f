"""Settings that only act when another one turns their feature on."""

from maester.config.optimizers import USUAL_COOLDOWN_STEPS, USUAL_MIN_LR_RATIO
from maester.config.settings import Config


def unused_settings(config: Config) -> list[str]:
    """Returns a warning for each setting that was changed from its default and has no effect."""
    selective = config.ac_mode == "selective"
    profiles = config.enable_profiling or config.enable_memory_snapshot
    needs = {
        "warmup_steps warmup_ratio": (config.warms_up, "a linear_warmup_* scheduler"),
        "min_lr_ratio": (
            config.decays or config.min_lr_ratio == USUAL_MIN_LR_RATIO,
            "a linear_warmup_* scheduler that decays",
        ),
        "cooldown_steps": (
            config.cools_down or config.cooldown_steps == USUAL_COOLDOWN_STEPS,
            "a linear_warmup_constant_*_decay scheduler",
        ),
        "cooldown_ratio": (config.cools_down, "a linear_warmup_constant_*_decay scheduler"),
        "selective_ac_option": (selective, 'ac_mode = "selective"'),
        "per_op_sac_force_recompute_mm_shapes_by_fqns": (
            (selective and config.selective_ac_option == "op") or config.ac_mode == "auto",
            'ac_mode = "selective" and selective_ac_option = "op"',
        ),
        "enable_loss_parallel enable_async_tensor_parallel": (
            config.tensor_parallel_degree > 1,
            "tensor_parallel_degree above 1",
        ),
        "pipeline_schedule": (
            config.pipeline_parallel_degree > 1,
            "pipeline_parallel_degree above 1",
        ),
        "z_loss_weight label_smoothing": (
            not config.distillation or config.distillation.weight < 1,
            "a distillation.weight below 1",
        ),
        "checkpoint_keep_every": (config.checkpoint_keep_last is not None, "checkpoint_keep_last"),
        "eval_interval eval_num_batches": (bool(config.dataset.eval_dirs), "dataset.eval_dirs"),
        "forced_load_parts": (config.forced_load_path is not None, "forced_load_path"),
        "base_model_width model_width base_head_dim mup_input_alpha mup_output_alpha": (
            config.enable_mup,
            "enable_mup = true",
        ),
        "profile_freq": (profiles, "enable_profiling or enable_memory_snapshot"),
    }
    switches = {
        "enable_cut_cross_entropy": "loss_chunk_tokens",
        "compile": "compile_backend enable_compiled_autograd",
        "enable_checkpoint": "checkpoint_interval checkpoint_interval_seconds checkpoint_async "
        "checkpoint_keep_last checkpoint_mirror",
        "model_weights_only": "export_dtype",
        "enable_float8": "float8_recipe enable_float8_all_gather",
        "enable_tensorboard": "save_tb_folder",
        "enable_wandb": "wandb_entity wandb_project wandb_mode",
        "enable_profiling": "traces_folder",
        "enable_memory_snapshot": "memory_snapshot_folder",
    }
    if config.objective == "dpo":  # It has no cross-entropy, and always takes its logits in chunks.
        names = "z_loss_weight label_smoothing enable_cut_cross_entropy"
        needs[names] = (False, 'objective = "next_token"')
        del switches["enable_cut_cross_entropy"]
    needs |= {names: (getattr(config, on), f"{on} = true") for on, names in switches.items()}
    speech_warnings = config.speech.unused() if config.speech else []
    return [*config.evaluation.unused(), *speech_warnings, *config.without_effect(needs)]
