//! What lets a reader drop repeats: `RANK/NUMBER/GTID`, the same whichever host a change was read from.

use tailrace_change::Batch;

/// `row` counts from the origin's first change. A copied row has the number 0.
pub fn set(position: &mut String, batch: &Batch, origin: u32, row: u32) {
    let origin = &batch.origins[origin as usize];
    let number = origin.first_number.wrapping_add(row);
    position.clear();
    for part in [origin.rank, number.into()] {
        position.push_str(itoa::Buffer::new().format(part));
        position.push('/');
    }
    // Without GTIDs there is one host, and the rank is the transaction's place in its binlog.
    match origin.transaction {
        Some(gtid) => position.push_str(batch.text(gtid)),
        None if number > 0 => position.push_str(itoa::Buffer::new().format(origin.rank)),
        None => {}
    }
}
