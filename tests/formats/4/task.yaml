name: Desk
context: a small shop
instructions: Say which tools apply.
model: scripted/model
style: {kind: grid, scale: yes_no, thinking: none, reasons: false, listing: lean, marker: Assessment complete., gate: false, generate: false}
screen: {use: on, embedder: built-in, shortlist: 3, max_loss: 0.01, fallback: false}
max_tools: 2
min_tools: 0
max_false_calls: 0.5
tools:
  - name: Refund
    description: getting money back
    parameters: {type: object, properties: {item: {type: string}}}
    examples: [please repay me]
    min_precision: 0.5
  - {name: Parcel, description: where a delivery is, min_recall: 0.5}
  - {name: Human, description: speaking to a person, threshold: 0.4, always: true}
