//! Chooses token sequences from several texts.

use std::ops::Range;

/// Tokens in an ordinary calibration sequence.
pub(super) const SHORT: usize = 512;
/// Recurrent state and distant keys behave differently late in a sequence, so one in every [`LONG_EVERY`] tokens is
/// this long.
const LONG: usize = 4096;
const LONG_EVERY: usize = 16384;

/// In a mix of `amount` tokens.
pub(crate) fn longest_sequence(amount: usize) -> usize {
    if amount < LONG_EVERY { SHORT } else { LONG }
}

/// Up to `amount` tokens in pieces of `length`. The texts take turns until they run out, and each one's pieces are
/// spread over the whole of it. So is the first half of them, which is all that sensitivity is probed on.
pub(super) fn pieces(texts: &[Vec<u32>], amount: usize, length: usize) -> Vec<Vec<u32>> {
    shared_pieces(texts, std::slice::from_ref(&(0..texts.len())), amount, length)
}

/// Like [`pieces`], but `sources` take turns, and the texts of each take its turns in turn.
pub(super) fn shared_pieces(
    texts: &[Vec<u32>],
    sources: &[Range<usize>],
    amount: usize,
    length: usize,
) -> Vec<Vec<u32>> {
    let mut shares = vec![0; texts.len()];
    let mut turns = Vec::new();
    let mut left = amount.min(texts.iter().map(Vec::len).sum());
    let mut orders: Vec<_> = sources.iter().map(|source| (source.len(), source.clone().cycle())).collect();
    while left > 0 {
        for (count, order) in &mut orders {
            let Some(index) = order.take(*count).find(|&index| shares[index] < texts[index].len()) else { continue };
            let tokens = length.min(texts[index].len() - shares[index]).min(left);
            if tokens > 0 {
                turns.push((index, shares[index], tokens));
                shares[index] += tokens;
                left -= tokens;
            }
        }
    }
    let cut = |(index, before, tokens): (usize, usize, usize)| {
        let unused = texts[index].len() - shares[index];
        let count = shares[index].div_ceil(length);
        let place = evens_first(before / length, shares[index] / length);
        let start = place * length + unused * place / count;
        texts[index][start..start + tokens].to_vec()
    };
    turns.into_iter().map(cut).collect()
}

/// Reorders `0..count`, and leaves later turns where they are.
fn evens_first(turn: usize, count: usize) -> usize {
    match turn.checked_sub(count.div_ceil(2)) {
        None => 2 * turn,
        Some(odd) if turn < count => 2 * odd + 1,
        Some(_) => turn,
    }
}

/// Cuts the long sequences of `amount` tokens off the ends of the texts, each from the one that is then the longest.
/// Any `sources` take turns at that, as long as they have a text that is long enough.
pub(super) fn take_long(
    texts: &mut [Vec<u32>],
    sources: &[Range<usize>],
    amount: usize,
    context: usize,
) -> Vec<Vec<u32>> {
    let count = amount.min(texts.iter().map(Vec::len).sum()) / LONG_EVERY;
    let take = |turn: usize| {
        let source = turn.checked_rem(sources.len()).map(|index| sources[index].clone());
        let source = source.filter(|source| texts[source.clone()].iter().any(|text| text.len() >= LONG.min(context)));
        let among = source.unwrap_or(0..texts.len());
        let text = texts[among].iter_mut().max_by_key(|text| text.len())?;
        Some(text.split_off(text.len().saturating_sub(LONG.min(context))))
    };
    (0..count).filter_map(take).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// Every token is distinct, and tells its text and position.
    fn texts(lengths: &[usize]) -> Vec<Vec<u32>> {
        lengths.iter().zip(0..).map(|(&length, text)| (0..length as u32).map(|at| text << 20 | at).collect()).collect()
    }

    #[test]
    fn the_amount_is_exact_and_nothing_repeats() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..200 {
            let lengths: Vec<usize> = (0..random.usize(1..5)).map(|_| random.usize(..900)).collect();
            let amount = random.usize(1..2500);
            let length = random.usize(1..300);
            let tokens = pieces(&texts(&lengths), amount, length).concat();
            assert_eq!(tokens.len(), amount.min(lengths.iter().sum()));
            assert_eq!(tokens.iter().collect::<HashSet<_>>().len(), tokens.len());
        }
    }

    #[test]
    fn texts_get_equal_shares_from_their_whole_length() {
        let tokens = pieces(&texts(&[100_000, 5000, 512]), 4608, 512).concat();
        let share = |text| tokens.iter().filter(|&&token| token >> 20 == text).count();
        assert_eq!([share(0), share(1), share(2)], [2048, 2048, 512]);
        assert!(tokens.iter().any(|token| (70_000..100_000).contains(token)));
    }

    #[test]
    fn the_first_half_of_the_pieces_reaches_every_quarter_of_a_text() {
        let all = pieces(&texts(&[16_000]), 1024, 128);
        assert_eq!(all[..4].iter().map(|piece| piece[0] / 4000).collect::<Vec<_>>(), [0, 1, 2, 3]);
    }

    #[test]
    fn long_sequences_are_unbroken_and_need_enough_tokens_and_context() {
        let lengths = |amount, context| {
            let mut texts = texts(&[20_000, 19_000]);
            let long = take_long(&mut texts, &[], amount, context);
            assert!(long.iter().all(|tokens| tokens.windows(2).all(|pair| pair[0] + 1 == pair[1])));
            assert_eq!(texts.concat().len() + long.concat().len(), 39_000);
            long.iter().map(Vec::len).collect::<Vec<_>>()
        };
        assert_eq!(
            [lengths(8192, 8192), lengths(16384, 8192), lengths(99_999, 2048)],
            [vec![], vec![4096], vec![2048; 2]]
        );
    }
}
