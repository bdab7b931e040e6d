# Distillation into any model with LoRA, on chats or plain text; distill_full trains all weights.
#   fleetx train -c distill --model STUDENT --teacher TEACHER --data FILE --output FOLDER
_base_: sft.yaml

Engine:
  num_train_epochs: 1
  save_load:
    output_dir: output/distill
    save_steps: 200

Model:
  objective: distill
  distill:
    divergence: forward
    temperature: 1
