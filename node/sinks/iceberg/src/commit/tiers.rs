//! This module chooses which files to merge, for data, deletes or manifests alike. A file is merged only with others
//! that together are about its size, so each row is rewritten a logarithmic number of times, and the count of files
//! stays logarithmic too.

/// Fewer files than this are not worth a merge.
const FEWEST: usize = 6;

/// This function takes the items that are worth merging out of the list. Those of half the `full` size stay as they
/// are.
pub fn take_small<T>(items: &mut Vec<T>, size: impl Fn(&T) -> u64, full: u64) -> Vec<T> {
    items.sort_by_key(&size);
    let sizes: Vec<u64> = items.iter().map(size).take_while(|size| *size < full / 2).collect();
    let mut below = 0;
    let mut count = 0;
    for (index, size) in sizes.iter().enumerate() {
        if index + 1 >= FEWEST && size * 3 <= below {
            count = index + 1;
        }
        below += size;
    }
    items.drain(..count).collect()
}

/// This function cuts a list into runs of at most the `full` size, or of one item.
pub fn pack<T>(items: impl IntoIterator<Item = T>, size: impl Fn(&T) -> u64, full: u64) -> Vec<Vec<T>> {
    let mut runs = Vec::<Vec<T>>::new();
    let mut filled = 0;
    for item in items {
        filled += size(&item);
        match runs.last_mut() {
            Some(run) if filled <= full => run.push(item),
            _ => {
                filled = size(&item);
                runs.push(vec![item]);
            }
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_count_of_files_and_the_work_stay_logarithmic() {
        for largest in [2, 1000] {
            let mut random = rand::rngs::StdRng::seed_from_u64(7);
            let (mut files, mut written, mut rewritten, mut most) = (Vec::new(), 0, 0, 0);
            for _ in 0..10_000 {
                files.push(random.random_range(1..largest));
                written += files[files.len() - 1];
                let merged: u64 = take_small(&mut files, |size| *size, u64::MAX).iter().sum();
                files.extend((merged > 0).then_some(merged));
                (rewritten, most) = (rewritten + merged, most.max(files.len()));
            }
            assert_eq!(files.iter().sum::<u64>(), written);
            assert!(
                most <= 30 && rewritten <= written * 8,
                "{most} files, {rewritten} for {written}"
            );
        }
    }
}
