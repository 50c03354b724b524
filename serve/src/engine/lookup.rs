//! Drafts for a model without an MTP head, by prompt lookup (Saxena, 2023; like LLMA, Yang et al., 2023,
//! arXiv:2304.04487): the tokens that followed the same n-gram earlier in the text.

use qconv_kernels::Recycled;

/// A single equal token predicts too little, and beyond the longest a match says no more.
const SHORTEST_MATCH: usize = 2;
const LONGEST_MATCH: usize = 8;

/// The `depth` tokens after the longest, and then latest, earlier occurrence of the end of `tokens`; or none.
pub(super) fn continuation(tokens: &[u32], depth: usize) -> Recycled<u32> {
    let mut longest = SHORTEST_MATCH - 1;
    let mut follower = None;
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let length = pairs.take(LONGEST_MATCH).take_while(|(earlier, latest)| earlier == latest).count();
        if length > longest {
            (longest, follower) = (length, Some(end));
        }
        if longest == LONGEST_MATCH {
            break;
        }
    }
    // A match close to the end is a loop, which goes round again.
    follower.map_or_else(Recycled::new, |start| tokens[start..].iter().cycle().take(depth).copied().collect())
}

#[cfg(test)]
mod tests {
    use super::continuation;

    #[test]
    fn follows_the_longest_match_then_the_latest() {
        assert_eq!(*continuation(&[1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3], 2), [4, 5]);
        assert_eq!(*continuation(&[2, 3, 4, 2, 3, 5, 6, 2, 3], 2), [5, 6]);
        assert_eq!(*continuation(&[7, 8, 7, 8], 5), [7, 8, 7, 8, 7]);
        assert!(continuation(&[1, 2, 3, 2], 3).is_empty());
        assert!(continuation(&[1], 3).is_empty());
    }
}
