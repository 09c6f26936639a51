//! A position holds the condition of each `copy --where` that is under way. That may spell out a row's values, so a reader
//! does not get it.

use serde_json::Value;
use tailrace_proto::ListPositionsResponse;

const HIDDEN: &str = "(hidden)";

pub(super) fn hide_conditions(response: &mut ListPositionsResponse) {
    for text in response.positions.iter_mut().filter_map(|it| it.position.as_mut()) {
        if let Ok(mut position) = serde_json::from_str(text)
            && hide_in(&mut position)
        {
            *text = position.to_string();
        }
    }
}

/// The fields are those of the copy's state, wherever a source keeps that. The result says whether any was found.
fn hide_in(value: &mut Value) -> bool {
    let mut conditions = Vec::new();
    let mut has_hidden = false;
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| has_hidden |= hide_in(item)),
        Value::Object(fields) => {
            for (name, field) in fields {
                match (name.as_str(), field) {
                    ("condition", running) => conditions.push(running),
                    ("partial", Value::Array(waiting)) => {
                        conditions.extend(waiting.iter_mut().filter_map(|pair| pair.get_mut(1)));
                    }
                    (_, other) => has_hidden |= hide_in(other),
                }
            }
        }
        _ => {}
    }
    for condition in conditions {
        *condition = HIDDEN.into();
        has_hidden = true;
    }
    has_hidden
}
