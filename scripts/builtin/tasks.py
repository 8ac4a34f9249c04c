"""The functions that the model can write, in Python, Rust and JavaScript."""

from typing import NamedTuple


class Task(NamedTuple):
    """Prose is in the notation of `words.expand`. `$x` is the parameter and `$y` a local."""

    name: str
    does: str  # ends "a function that ..."
    topic: str  # the short way to ask
    idea: str
    parameters: list[str]
    locals: list[str]
    python: str
    rust: str
    javascript: str


NUMBER, LIST, TEXT = ["n", "num"], ["numbers", "values", "items"], ["text", "s", "word"]
TOTAL = ["total", "result", "acc"]

TASKS = [
    Task(
        "fibonacci",
        "[returns|computes|calculates] [the nth Fibonacci number|Fibonacci numbers"
        "|the Fibonacci sequence]",
        "[Fibonacci|fibonacci]",
        "[Each number is the sum of the two before it, so two variables are enough"
        "|Recursion would repeat work, so a loop over pairs is better]",
        NUMBER,
        [""],
        """def $name($x):
    a, b = 0, 1
    for _ in range($x):
        a, b = b, a + b
    return a""",
        """fn $name($x: u32) -> u64 {
    let (mut a, mut b) = (0, 1);
    for _ in 0..$x {
        (a, b) = (b, a + b);
    }
    a
}""",
        """function $name($x) {
  let [a, b] = [0, 1];
  for (let i = 0; i < $x; i++) {
    [a, b] = [b, a + b];
  }
  return a;
}""",
    ),
    Task(
        "factorial",
        "[returns|computes|calculates] [the factorial of a number|a factorial|n factorial]",
        "factorial",
        "[I can multiply the numbers in a loop, starting from one"
        "|The empty product is one, so zero needs no special case]",
        NUMBER,
        TOTAL,
        """def $name($x):
    $y = 1
    for i in range(2, $x + 1):
        $y *= i
    return $y""",
        """fn $name($x: u64) -> u64 {
    let mut $y = 1;
    for i in 2..=$x {
        $y *= i;
    }
    $y
}""",
        """function $name($x) {
  let $y = 1;
  for (let i = 2; i <= $x; i++) {
    $y *= i;
  }
  return $y;
}""",
    ),
    Task(
        "is_prime",
        "[checks|tests|tells] [whether a number is prime|if a number is prime|for primes]",
        "[prime check|prime number|is prime|primality test]",
        "[It is enough to try divisors up to the square root"
        "|Numbers below two are not prime, and the rest need trial division]",
        NUMBER,
        ["d", "i", "k"],
        """def $name($x):
    $y = 2
    while $y * $y <= $x:
        if $x % $y == 0:
            return False
        $y += 1
    return $x >= 2""",
        """fn $name($x: u64) -> bool {
    let mut $y = 2;
    while $y * $y <= $x {
        if $x % $y == 0 {
            return false;
        }
        $y += 1;
    }
    $x >= 2
}""",
        """function $name($x) {
  for (let $y = 2; $y * $y <= $x; $y++) {
    if ($x % $y === 0) {
      return false;
    }
  }
  return $x >= 2;
}""",
    ),
    Task(
        "reverse",
        "[reverses|reverse] [a string|some text|a word]",
        "[string reversal|reverse a string|reverse string]",
        "[I can walk the characters from the end|The language can reverse a sequence for me]",
        TEXT,
        [""],
        """def $name($x):
    return "".join(reversed($x))""",
        """fn $name($x: &str) -> String {
    $x.chars().rev().collect()
}""",
        """function $name($x) {
  return [...$x].reverse().join("");
}""",
    ),
    Task(
        "is_palindrome",
        "[checks|tests|tells] [whether|if] a [string|word] is a palindrome",
        "[palindrome|palindrome check]",
        "[A palindrome reads the same from both ends|I can compare the text with its mirror image]",
        TEXT,
        ["lower", "clean"],
        """def $name($x):
    $y = $x.lower()
    return $y == $y[::-1]""",
        """fn $name($x: &str) -> bool {
    let $y = $x.to_lowercase();
    $y.chars().eq($y.chars().rev())
}""",
        """function $name($x) {
  const $y = $x.toLowerCase();
  return $y === [...$y].reverse().join("");
}""",
    ),
    Task(
        "sum_list",
        "[sums|adds up|returns the sum of|adds] [a list of numbers|a list|an array|numbers]",
        "[sum of a list|sum|array sum]",
        "[A running total that starts at zero will do|One pass over the list is enough]",
        LIST,
        TOTAL,
        """def $name($x):
    $y = 0
    for x in $x:
        $y += x
    return $y""",
        """fn $name($x: &[i64]) -> i64 {
    let mut $y = 0;
    for x in $x {
        $y += x;
    }
    $y
}""",
        """function $name($x) {
  let $y = 0;
  for (const x of $x) {
    $y += x;
  }
  return $y;
}""",
    ),
    Task(
        "sort_list",
        "[sorts|sort] [a list of numbers|a list|an array|numbers]",
        "[bubble sort|sorting|sort a list]",
        "[Bubble sort is slow but short|I can swap neighbours until they are all in order]",
        LIST,
        [""],
        """def $name($x):
    for end in range(len($x), 1, -1):
        for i in range(1, end):
            if $x[i - 1] > $x[i]:
                $x[i - 1], $x[i] = $x[i], $x[i - 1]
    return $x""",
        """fn $name($x: &mut [i64]) {
    for end in (2..=$x.len()).rev() {
        for i in 1..end {
            if $x[i - 1] > $x[i] {
                $x.swap(i - 1, i);
            }
        }
    }
}""",
        """function $name($x) {
  for (let end = $x.length; end > 1; end--) {
    for (let i = 1; i < end; i++) {
      if ($x[i - 1] > $x[i]) {
        [$x[i - 1], $x[i]] = [$x[i], $x[i - 1]];
      }
    }
  }
  return $x;
}""",
    ),
    Task(
        "multiples",
        "[keeps|returns|filters|finds] the [multiples of $n|numbers divisible by $n][ in a list|]",
        "multiples of $n",
        "[A multiple of $n leaves no remainder|I can filter on the remainder after dividing by $n]",
        LIST,
        [""],
        """def $name($x):
    return [x for x in $x if x % $n == 0]""",
        """fn $name($x: &[i64]) -> Vec<i64> {
    $x.iter().copied().filter(|x| x % $n == 0).collect()
}""",
        """function $name($x) {
  return $x.filter((x) => x % $n === 0);
}""",
    ),
    Task(
        "fizzbuzz",
        "[prints|plays|does] [FizzBuzz|fizzbuzz] [up to|to] $n",
        "[FizzBuzz|fizzbuzz] [up to|to] $n",
        "[Three gives Fizz and five gives Buzz, up to $n|The loop runs from one to $n]",
        [""],
        ["word", "out"],
        """def $name():
    for i in range(1, $n + 1):
        $y = "Fizz" * (i % 3 == 0) + "Buzz" * (i % 5 == 0)
        print($y or i)""",
        """fn $name() {
    for i in 1..=$n {
        match (i % 3, i % 5) {
            (0, 0) => println!("FizzBuzz"),
            (0, _) => println!("Fizz"),
            (_, 0) => println!("Buzz"),
            _ => println!("{i}"),
        }
    }
}""",
        """function $name() {
  for (let i = 1; i <= $n; i++) {
    const $y = (i % 3 ? "" : "Fizz") + (i % 5 ? "" : "Buzz");
    console.log($y || i);
  }
}""",
    ),
]
