//! This module fills a task's names into the commands that a fix advises.

/// Most code does not know its task's name, so it writes a command as `tailrace VERB PIPELINE ... --shard SHARD`, in
/// backticks. This function replaces the two placeholders, and only in those places.
pub fn fill_in_task(fix: &str, pipeline: &str, shard: &str) -> String {
    let fill = |part: &str| match part.strip_prefix("tailrace ") {
        Some(command) => format!("tailrace {}", fill_in_command(command, pipeline, shard)),
        None => part.to_owned(),
    };
    let parts: Vec<String> = fix.split('`').map(fill).collect();
    parts.join("`")
}

fn fill_in_command(command: &str, pipeline: &str, shard: &str) -> String {
    let mut words: Vec<String> = command.split(' ').map(str::to_owned).collect();
    for index in 1..words.len() {
        if index == 1 && words[index] == "PIPELINE" {
            words[index] = pipeline.to_owned();
        } else if words[index - 1] == "--shard" && words[index] == "SHARD" {
            words[index] = shell_word(shard);
        }
    }
    words.join(" ")
}

/// This function returns the text as one word of a shell's command.
pub fn shell_word(text: &str) -> String {
    let is_plain = text
        .chars()
        .all(|letter| letter.is_alphanumeric() || "_-.:/".contains(letter));
    if is_plain {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_that_is_named_like_a_placeholder_keeps_its_name() {
        let fix = "Mend SHARDS.t, and run `tailrace copy PIPELINE SHARDS.t --shard SHARD`.";
        let filled = "Mend SHARDS.t, and run `tailrace copy shop SHARDS.t --shard 'eu 1'`.";
        assert_eq!(fill_in_task(fix, "shop", "eu 1"), filled);
    }
}
