//! Topics are named by Kafka's rule, whatever the sink.

pub fn is_legal_in_topic(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "._-".contains(letter)
}

pub fn sanitise(name: &str) -> String {
    name.chars()
        .map(|letter| if is_legal_in_topic(letter) { letter } else { '_' })
        .collect()
}

/// `what` begins the message.
pub fn require_topic_name(what: &str, name: &str) -> Result<(), String> {
    if (1..=249).contains(&name.len()) && name.chars().all(is_legal_in_topic) {
        Ok(())
    } else {
        Err(format!(
            "{what} {name:?} must be 1 to 249 letters, digits, `.`, `_` or `-`"
        ))
    }
}
