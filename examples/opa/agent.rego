# Run with: opa run --server --addr 127.0.0.1:8181 agent.rego
package agent

default decision := {"effect": "deny", "reason": "the agent may only read, upload, and refund"}

decision := {"effect": "allow"} if input.action == "http:GET"

# An upload's body need not be readable.
decision := {"effect": "allow"} if {
	input.action == "http:PUT"
	input.resource == "shop/upload"
	not input.tainted
}

decision := {"effect": "allow"} if refund <= 100

decision := {"effect": "ask", "reason": "a refund over 100 needs a person"} if refund > 100

# Undefined unless the amount was read, so a body that could not be read gets the default.
refund := amount if {
	input.action == "http:POST"
	input.resource == "shop/refunds"
	input.principal == "user:anne"
	amount := input.attributes.json.amount
	is_number(amount)
	amount > 0
}
